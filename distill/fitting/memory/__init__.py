"""Laws with memory: which filters a rig needs, and the distance as they and the gains vary."""
