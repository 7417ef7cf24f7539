"""What runs at a site. The Flower ClientApp is `fedshift_client.app:app`."""
