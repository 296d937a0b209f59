"""The scheduling pass that all policies share: order, reserve, backfill, preempt and migrate."""
