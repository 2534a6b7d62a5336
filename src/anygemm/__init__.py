"""One fast matrix multiply for every number format from 1 bit to 64."""
