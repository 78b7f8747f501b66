"""How fast an engine would be: its steps are traced on the emulator, and priced by `spec.op_times`."""
