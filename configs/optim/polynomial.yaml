schedule: polynomial
