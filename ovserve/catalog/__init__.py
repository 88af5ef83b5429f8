"""Which models a server offers, and which versions of them are on disk: from flags, a repository or OVMS's config."""
