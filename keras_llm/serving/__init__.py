"""A server with OpenAI's interface. Only this package knows HTTP, and needs the `serve` extra."""
