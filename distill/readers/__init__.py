"""Numbers that users type or save: tables, states, logs and bare matrices."""
