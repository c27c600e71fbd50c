schedule: cosine
