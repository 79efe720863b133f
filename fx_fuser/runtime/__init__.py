"""Running what the compiler made: guards, allocations, launches, and CUDA graphs. Nothing here plans or schedules."""
