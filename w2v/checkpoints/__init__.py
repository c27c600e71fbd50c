"""The stored format, and conversion from and to other toolkits."""
