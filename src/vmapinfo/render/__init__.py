"""From a report to rows, and from those to text, data files, HTML and pictures. No torch."""
