"""GPUs to plan for without having them at hand. The figures are nominal."""
