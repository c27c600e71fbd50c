"""What a run tells its user: metrics, alarms and trackers."""
