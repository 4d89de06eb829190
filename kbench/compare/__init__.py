"""Whether a change made a difference: verdicts, the gate, history and kernel diffs."""
