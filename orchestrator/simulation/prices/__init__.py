"""How long an operator takes on a GPU: a `Call` becomes `Work`, and a roofline gives that its seconds."""
