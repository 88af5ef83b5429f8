"""What chat formats parse tool calls with: an incremental reader, JSON repair, and the types of arguments."""
