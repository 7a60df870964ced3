"""What Messages and Responses share: conversations and answers that are lists of typed blocks."""
