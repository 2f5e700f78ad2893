"""What every part needs: errors, words, files, hooks, and the names in pickles."""
