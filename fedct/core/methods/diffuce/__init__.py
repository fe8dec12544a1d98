"""DiffuCE (Su et al., WACV 2025), written from the paper on diffusers and peft."""
