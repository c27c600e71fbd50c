# For a corpus on a slow or shared file system.
workers: 8
prefetch: 8
timeout_seconds: 180
