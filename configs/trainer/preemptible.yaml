# For machines that can vanish without a signal.
save_every_minutes: 5
