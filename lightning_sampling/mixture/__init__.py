"""Open every source of a config, divide its rows among the roles, and plan what is drawn."""
