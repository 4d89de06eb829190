"""Load generation: arrival schedules and LLM clients."""
