defaults:
  - schema/settings
  - command
  - _self_

hydra:
  help:
    header: |
      w2v export checkpoint=RUN format=fairseq|onnx out=FILE
      Convert a checkpoint for another tool.
