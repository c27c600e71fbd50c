defaults:
  - schema/settings
  - command
  - _self_

hydra:
  help:
    header: |
      w2v export checkpoint=RUN format=fairseq|hf|onnx|fst out=PATH
      Convert a checkpoint for another tool.
