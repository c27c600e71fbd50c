schedule: tri_stage
warmup_updates: null
