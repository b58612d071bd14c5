"""What users import: agents, tools, the runtime, handles and the test kit."""
