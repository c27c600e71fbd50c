defaults:
  - schema/settings
  - command
  - _self_

hydra:
  help:
    header: |
      w2v align checkpoint=RUN data=AUDIO text=TRANSCRIPT out=FILE.ctm|.jsonl|.srt|.TextGrid|.tsv
      Give each word of a known transcript its times. data= may also be a list with transcripts.
