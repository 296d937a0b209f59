"""The scheduler's decisions, as a pure state machine: no Redis, processes or clock."""
