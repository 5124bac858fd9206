"""OpenAI's routes for embeddings and models, and the rerank routes of Cohere and Jina."""
