"""What every layer needs: settings, atomic files, lines of text, logging and devices."""
