"""The closest law that keeps a plant safe."""
