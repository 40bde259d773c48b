"""Safe Outputs: the agent proposes, deterministic gates decide, and a separate step writes."""
