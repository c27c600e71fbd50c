defaults:
  - schema/settings
  - command
  - _self_

hydra:
  help:
    header: |
      w2v export checkpoint=RUN format=fairseq|hf|onnx|fst out=PATH

      Convert a checkpoint for another tool.

      For example: w2v export checkpoint=runs/encoder format=fairseq out=model.pt
