"""Records a whole layer, children included, in a sandbox that guards each read and stops at the first side effect."""
