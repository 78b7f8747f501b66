"""What serving costs: the chip table, the memory plan, and the traced, counted and modelled step."""
