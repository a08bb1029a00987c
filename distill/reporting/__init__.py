"""Pictures of a controller beside its teacher."""
