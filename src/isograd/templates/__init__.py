"""Find out what a chat template does by rendering small probe conversations. No code here knows a model by name."""
