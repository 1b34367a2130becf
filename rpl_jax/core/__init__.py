"""Infrastructure that is independent of speakers: settings, files, the terminal and devices."""
