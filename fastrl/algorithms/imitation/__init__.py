"""The parts of GAIL, InfoGAIL and HGAIL."""
