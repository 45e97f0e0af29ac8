"""Many model servers behind one OpenAI endpoint."""
