"""The commands `serve`, `tune`, `load`, `calibrate`, `estimate` and `plan`."""
