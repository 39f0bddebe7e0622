# The category names of the built-in privacy rules. Letter case and accents are ignored.

# A venue in one of these categories is eligible for its visitors only. The whole name must match, except for a
# suffix in parentheses, as in "Home (private)".
private_categories: [
  # English, including the categories of Foursquare, Gowalla and OpenStreetMap
  Home, Homes, My Home, House, Private, Private Home, Private House, Private Residence, Residence, Residential,
  Residential Building, Dwelling, Flat, Apartment, Apartments, Apartment Building, Condo, Condominium,
  Apartment or Condo, Apartment / Condo, Housing Development, Trailer Park, College Residence Hall, Residence Hall,
  Dormitory, Dorm, Fraternity House, Sorority House, Frat House, Craftsman, Duplex, Modern, Victorian, Townhouse,
  # German, Dutch and the Nordic languages
  Zuhause, Zu Hause, Wohnung, Wohnhaus, Wohngebäude, Wohnheim, Privatwohnung, Haus, Thuis, Huis, Woning, Hem, Hjem,
  Bostad, Bolig, Lägenhet, Leilighet, Lejlighed, Koti, Asunto,
  # French, Spanish, Portuguese, Italian and Romanian
  Maison, Domicile, Chez moi, Appartement, Immeuble résidentiel, Logement, Casa, Mi casa, Hogar, Domicilio, Vivienda,
  Residencia, Apartamento, Piso, Edificio residencial, Lar, Moradia, Abitazione, Appartamento, Residenza, Acasă,
  Locuință,
  # Slavic languages, Greek, Hungarian and Turkish
  Дом, Квартира, Жилой дом, Дім, Будинок, Dom, Mieszkanie, Domov, Byt, Σπίτι, Κατοικία, Otthon, Lakás, Ev, Konut,
  # Arabic, Persian, Hebrew and the languages of South Asia and East Africa
  منزل, المنزل, بيت, البيت, شقة, خانه, בית, דירה, گھر, घर, निवास, বাড়ি, வீடு, Nyumbani,
  # East and Southeast Asia
  自宅, 家, 住宅, 住居, 実家, アパート, マンション, 住家, 公寓, 家庭, 小区, 宿舍, 집, 자택, 주택, 아파트, บ้าน, ที่พักอาศัย,
  Nhà, Nhà riêng, Căn hộ, Rumah, Apartemen, Bahay]

# A category that contains one of these words shows that its venues are public, so home detection skips them.
# A plural in -s matches too.
public_words: [
  # Food and drink
  restaurant, restaurante, ristorante, cafe, caffe, cafeteria, coffee, tea, bar, pub, gastropub, brewery, winery, bakery,
  bistro, brasserie, diner, deli, bodega, steakhouse, pizza, pizzeria, burger, sandwich, sushi, noodle, ramen, taco,
  burrito, salad, bbq, breakfast, dessert, cream, food, joint, truck, saloon, lounge, nightclub, club, starbucks,
  # Shops and services
  shop, store, market, supermarket, grocery, mall, boutique, bookstore, drugstore, pharmacy, apparel, bank, salon,
  barbershop, spa, laundry, automotive, gas, hotel, motel, hostel, resort, office, coworking, factory,
  # Transport
  station, subway, metro, train, rail, tram, bus, ferry, airport, terminal, bridge, parking, harbor, marina,
  # Sport, leisure and culture
  gym, fitness, yoga, stadium, arena, field, court, golf, bowling, rink, park, playground, plaza, square, beach, zoo,
  aquarium, museum, gallery, theater, theatre, cinema, multiplex, cineplex, casino, arcade, music, concert, monument,
  landmark, lookout,
  # Institutions
  school, university, college, library, church, temple, shrine, mosque, synagogue, hospital, medical, clinic,
  government, courthouse, convention]

# A category that contains one of these words never counts as public, as in "University Housing".
residential_words: [
  home, private, residence, residential, housing, apartment, condo, dormitory, dorm, trailer, caravan, living]
