"""How a process joins the mesh, and how it tracks the workers in it."""
