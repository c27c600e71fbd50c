defaults:
  - schema/settings
  - command
  - _self_

hydra:
  help:
    header: |
      w2v align checkpoint=RUN data=AUDIO [text=FILE out=FILE]

      Give each word of a known transcript its times. data= is one recording with text=, or a list
      with transcripts.

      For example: w2v align checkpoint=runs/demo data=demo out=words.ctm
