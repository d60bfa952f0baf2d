"""What several views send: source lines, statements and arrays in brief."""
