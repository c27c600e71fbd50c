schedule: inverse_sqrt
