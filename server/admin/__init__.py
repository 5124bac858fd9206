"""The routes that manage models: uploads, versions, aliases and quantizing."""
