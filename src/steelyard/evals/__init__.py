"""Loss sets, multiple choice and classes, behind one small protocol."""
