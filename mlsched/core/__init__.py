"""The state machine. Events go in and changes come out; time is an argument."""
