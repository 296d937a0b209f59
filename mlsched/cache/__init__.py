"""Cache-aware placement (Spread-n-Share): profiling programs, and booking cache for them."""
