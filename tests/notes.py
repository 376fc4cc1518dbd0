def codes(notes):
    return [note.code for note in notes]
