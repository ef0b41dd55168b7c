"""What operators read and control: status, pauses, dead letters, timelines, previews and retention."""
