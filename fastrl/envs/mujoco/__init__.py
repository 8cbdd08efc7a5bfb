"""Gymnasium's MuJoCo tasks inside the kernels. MuJoCo itself is imported only when one is made."""
