"""What a run writes: its folder, its log and its checkpoints."""
