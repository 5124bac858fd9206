"""OpenAI's routes for completions, embeddings and models, and Cohere's and Jina's for reranking."""
